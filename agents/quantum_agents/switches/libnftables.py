"""The library behind `nft`. Starting the program takes longer than a small change does."""

import ctypes
import threading
from functools import cache

_mutex = threading.Lock()  # It keeps some state outside its contexts.


def run(script: str, *, keep_socket: bool = False) -> str:
    """Carry out all of it or none, in this thread's namespace. Gives why not, or nothing.

    Each call has a context of its own, so none acts on an earlier one's picture of the rules.
    """
    try:
        library = _library()
    except OSError as error:
        return str(error)
    with _mutex:
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        try:
            library.nft_ctx_buffer_error(context)
            if not library.nft_run_cmd_from_buffer(context, script.encode()):
                return ""
            said: bytes = library.nft_ctx_get_error_buffer(context)
            return said.decode(errors="replace").partition("\n")[0] or "It gave no reason"
        finally:
            if not keep_socket:
                library.nft_ctx_free(context)


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnftables.so.1")
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library
