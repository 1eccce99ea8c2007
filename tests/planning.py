from fundus.imaging.cache import PixelCache
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.plan_run import plan_run
from fundus.workflows.train.read_cohort import read_cohort


def build_plan(config):
    return plan_run(config, read_cohort(config))


def audit_plan(config):
    return audit_cohort(config, build_plan(config), PixelCache())
