"""Where each stage runs."""

from dataclasses import dataclass

from quantmill.errors import InputError, require_positive


@dataclass(frozen=True)
class PlacementSettings:
    """The name of a Prefect work pool for each stage, or None for the flow's own process."""

    load: str | None = None
    dispatch: str | None = None
    calibrate: str | None = None
    refine: str | None = None
    search: str | None = None
    train: str | None = None
    export: str | None = None
    verify: str | None = None
    wait_seconds: float = 300.0  # For a pool that has no worker.

    def __post_init__(self) -> None:
        require_positive("placement.wait_seconds", self.wait_seconds)
        for stage, pool in self.pools().items():
            require_prefect_name(f"placement.{stage}", pool)

    def pools(self) -> dict[str, str]:
        return {stage: pool for stage, pool in vars(self).items() if isinstance(pool, str)}


def require_prefect_name(key: str, name: str) -> None:
    if not name.strip(" .") or set(name) & set("/%&><?#"):
        raise InputError(f"{key} cannot be '{name}'. Give a name with none of / % & > < ? # in it.")
