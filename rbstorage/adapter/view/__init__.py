"""What reads return: copies of some rows, or a view of all of them that decodes no frame."""

from rbstorage.adapter.view.sources import StoreHandle
from rbstorage.adapter.view.storage_view import RowReader

__all__ = ["RowReader", "StoreHandle"]
