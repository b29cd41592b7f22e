"""The variables that start with a project's own prefix, such as MYPKG_BUILD_NATIVE."""

from typing import NamedTuple

from kernelwright.environment import Environment

OUR_PREFIX = "KERNELWRIGHT"


class Switches(NamedTuple):
    """Read a variable under the project's prefix, or else under ours."""

    env: Environment
    prefix: str = OUR_PREFIX

    def variable(self, name: str) -> str:
        """Return the variable to read for `name`: the project's own, unless only ours is set."""
        own, ours = f"{self.prefix}_{name.upper()}", f"{OUR_PREFIX}_{name.upper()}"
        return ours if self.env.get(ours) and not self.env.get(own) else own

    def text(self, name: str) -> str | None:
        return self.env.get(self.variable(name))

    def switch(self, name: str) -> bool | None:
        return self.env.switch(self.variable(name))

    def with_max_jobs(self) -> Environment:
        """The environment, with the project's limit as MAX_JOBS unless that is set."""
        jobs = None if self.env.get("MAX_JOBS") else self.env.count(self.variable("MAX_JOBS"))
        if jobs is None:
            return self.env
        return Environment({**self.env.variables, "MAX_JOBS": str(jobs)})
