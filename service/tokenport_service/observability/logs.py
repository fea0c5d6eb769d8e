"""Logs one line for each event to standard error, as JSON or text."""

import logging
import sys
import traceback
import warnings
from datetime import UTC, datetime

import orjson

from tokenport_service.settings import Settings


class LineFormatter(logging.Formatter):
    is_json = True

    def format(self, record: logging.LogRecord) -> str:
        level, message = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info and record.exc_info[0]:
            # An exception's message may quote request text, so only its type and frames are logged.
            frames = traceback.extract_tb(record.exc_info[2])
            fields["exception"] = record.exc_info[0].__name__
            fields["traceback"] = [f"{f.filename}:{f.lineno} in {f.name}" for f in frames]
        if not self.is_json:
            suffix = "".join(f" {name}={value}" for name, value in fields.items())
            return f"{self.formatTime(record, '%H:%M:%S')} {level:7} {message}{suffix}"
        time = datetime.fromtimestamp(record.created, UTC)
        event = {"time": time, "level": level, "logger": record.name, "pid": record.process}
        return orjson.dumps(event | {"message": message} | fields).decode()


def configure_logging(settings: Settings) -> None:
    handler, formatter, log_format = logging.StreamHandler(), LineFormatter(), settings.log_format
    formatter.is_json = not sys.stderr.isatty() if log_format == "auto" else log_format == "json"
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # They are about callers' image files.
    # Other libraries stay at WARNING, since their verbose messages might contain request text.
    logging.getLogger("tokenport").setLevel(settings.log_level.upper())
