"""The first task: all that can be refused before any work. A scheduled run has had no command to check it."""

import logging

from quantmill.errors import InputError
from quantmill.gates import require_judgeable
from quantmill.outputs import check_output_dir
from quantmill.tasks.job import Job
from quantmill.tasks.pools import require_pools
from quantmill.tasks.sources import require_model_with_data
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.training import delegates_code

logger = logging.getLogger("quantmill")


@stage_task
def check_inputs(job: Job) -> None:
    settings = job.settings
    require_model_with_data(settings)
    check_output_dir(settings)
    if job.store.shared:
        job.store.shared.check()
    elif set(settings.placement.pools().values()) - {job.pool}:
        raise InputError("Work pools need a store that they share. Set QUANTMILL_STORE to a folder or an s3:// URL.")
    require_pools(settings.placement.pools().values())
    job.record.tag({"device": job.flow_device})
    delegates_code(settings.train)
    require_judgeable(settings, job.inputs)
    source, data = job.inputs.source, job.inputs.data
    job.record.tag({"hash.model": source.digest, "hash.data": data.digest, "hash.eval": data.eval_digest})
    logger.info("%-10s %-20s %s", "inputs", "checked", data.description)
