"""`rbstorage convert`: from stores and other formats to one of them, a few rows at a time.

`sources/` reads each format as a `Source`, `merge.py` makes one `Source` of several, and `targets/`
writes one out. No source is ever unpickled, and only Arrow files are mapped.
"""

from rbstorage.convert.api import Converted, convert
from rbstorage.convert.source import ConvertError

__all__ = ["ConvertError", "Converted", "convert"]
