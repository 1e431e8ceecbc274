import logging
import os

log = logging.getLogger("firesteel")
if os.environ.get("FIRESTEEL_LOG", "0") not in ("", "0"):
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("firesteel: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
