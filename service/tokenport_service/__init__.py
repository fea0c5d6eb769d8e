"""Tokenport's HTTP service. Start reading at `http.gateway`, which handles every request."""

import logging

logger = logging.getLogger("tokenport.service")
