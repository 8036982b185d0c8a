"""The black-box Op, external programs, designs and the ensemble runner."""
