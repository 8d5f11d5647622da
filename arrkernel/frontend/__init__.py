"""From Python source to IR: regions, their partial evaluation, and their guards."""
