import pytest
import snakemake.common.tests

from snakemake_executor_plugin_gpuslots import ExecutorSettings


@pytest.mark.core
class TestConformance(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "gpuslots"

    def get_executor_settings(self):
        return ExecutorSettings()
