"""What reads return: copies of some rows, or a view of all of them that decodes no frame."""

from rbstorage.adapter.view.storage_view import RowReader, StoreHandle

__all__ = ["RowReader", "StoreHandle"]
