"""Marks that several files of scenarios use."""

import pytest

# The back ends see only the result of such a decision, so another set-up would show nothing new.
decided_in_the_plan = pytest.mark.setups("unset")
