import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ratoon.core.errors import ServiceError
from ratoon.integrations.ray.cluster import check_reachable


def test_a_web_server_such_as_the_dashboard_is_not_taken_for_a_cluster():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ServiceError, match="another kind of server"):
            check_reachable(f"127.0.0.1:{server.server_port}")
