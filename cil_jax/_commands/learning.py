import argparse
from cil_jax._config import loading
from cil_jax._run import training


def run_train(flags):
    config = loading.override(loading.load_config(flags.config), flags.overrides)
    r = training.train(config, flags.workdir or loading.default_workdir(flags.config))
    print({k: (v["acc_all"], v["acc_avg"]) for k, v in (r["variants"] | r["diagnostics"]).items()})
