"""The public surface of release 948a7f9: its commands, flags, routes and stored files.

These tests drive the product from outside, so they hold wherever its modules move. The surface may grow;
a failure here means that something a user relies on has changed.
"""

import pytest

pytest.register_assert_rewrite("tests.released.clients", "tests.released.release")
