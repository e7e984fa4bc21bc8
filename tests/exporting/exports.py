from dsv_train.commands import export as command
from dsv_train.configs.load import load_config


def export(run_dir, folder, *overrides):
    command.run(load_config([f"run.dir={run_dir}", f"export.dir={folder}", *overrides]))
    return folder
