"""Runs moto's S3 server on loopback, at the port that is its one argument."""

import logging
import sys

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

if __name__ == "__main__":
    logging.disable()  # Nobody reads the output, and a full pipe would stop the server.
    make_server("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), True).serve_forever()
