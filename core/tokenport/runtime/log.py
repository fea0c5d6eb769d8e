"""The library's logger. It never receives a user's text."""

import logging

log = logging.getLogger("tokenport")
