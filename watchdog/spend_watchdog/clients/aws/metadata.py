"""The instance that this host is, if it is one."""

import re
from contextlib import suppress
from pathlib import Path

ASSET_TAG = Path("/sys/devices/virtual/dmi/id/board_asset_tag")


def own_instance() -> str | None:
    """Nitro hosts carry their id in the firmware, which works where the metadata service is shut off."""
    with suppress(OSError, ValueError):
        if found := _as_id(ASSET_TAG.read_text()):
            return found
    return _ask_metadata_service()


def _ask_metadata_service() -> str | None:
    from botocore.session import Session
    from botocore.utils import InstanceMetadataRegionFetcher

    class Fetcher(InstanceMetadataRegionFetcher):
        """botocore's own, for its tokens, its settings and AWS_EC2_METADATA_DISABLED."""

        def instance_id(self) -> str:
            token = self._fetch_metadata_token()  # type: ignore[attr-defined]
            return str(self._get_request("latest/meta-data/instance-id", None, token).text)  # type: ignore[attr-defined]

    with suppress(Exception):  # Off EC2 it fails, in ways that have no common base.
        names = ("ec2_metadata_service_endpoint", "ec2_metadata_service_endpoint_mode", "ec2_metadata_v1_disabled")
        config = {name: Session().get_config_variable(name) for name in names}
        return _as_id(Fetcher(timeout=1, config=config).instance_id())
    return None


def _as_id(text: str) -> str | None:
    return text.strip() if re.fullmatch(r"i-[0-9a-f]{8,17}", text.strip()) else None
