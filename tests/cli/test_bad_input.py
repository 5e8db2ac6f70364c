"""Bad input, the shipped configs, and the shape of the package."""

import re

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=fusion_r18"], r"image-net\.org.*--config=quickstart"),
        (["--config=fusoin_r18"], "Did you mean 'fusion_r18'"),
        (["--config=cifar100:podnot"], "method can't be 'podnot'"),
        (["--config=folder"], "Pass --config.data.path"),
        (["--config=quickstart", "--config.data.path=nowhere"], "nowhere' doesn't exist"),
        (["--config=quickstart", "--config.data.path=."], "holds no images"),
        (["--config=quickstart", "--config.base.epoch=3"], "Did you mean 'base.epochs'"),
        (["--config=quickstart", "--config.base.epochs=many"], "can't be 'many'. Give a whole"),
        (["--config=quickstart", "--config.base.learning_rate=-1"], "can't be -1"),
        (["--config=quickstart", "--config.protocol.base_classes=11"], "is 11.*has 10 classes"),
        (["--config=quickstart", "--config.base.batch_size=30"], "30, which 4 devices don't"),
        (["--config=quickstart", "--config.memory.per_class=0"], "needs exemplars"),
        (["--config=quickstart", "--config.method=mine.py"], "mine.py' doesn't exist"),
        (["--config=quickstart", "--config.model.pretrained=a.pth"], "no weights at"),
        (["--config=quickstart", "--workdir=foo://x/y"], "Give a local path"),
        (["--config=quickstart", "--config.run.base_from=nowhere", "--dry_run"], "is not a run"),
        (["--config=quickstart", "--config.base.sizes=8"], "one share for each of base.sizes"),
        (
            ["--config=quickstart", "--config.base.sizes=9", "--config.base.grow_at=.5"],
            "up to data",
        ),
        (["--config=quickstart", "--config.base.optimiser=adam"], "one of sgd, nesterov, adamw"),
        (["--config=quickstart", "--config.protocol.order=0.5"], "Give class names, or whole"),
        (["--config=quickstart", "--config.data.std=inf,1,1"], "data.std can't be"),
        (["--config=quickstart", "--config.fusion.combiner=x"], "one of transfer, logits, replay"),
        (["trian"], "Did you mean 'train'"),
        (["predict", ".", "a.png"], "is not a run"),
        (["report", "nowhere", "--out=out"], "is not a run"),
        (["add", "a", "b", "--workdir=c", "--max_drop=nan"], "'nan'"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli(*arguments, status=2)
    assert re.search(message, printed.err.splitlines()[-1]) and not printed.out
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_not_overwritten(cli, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "thesis.tex" in cli("--config=quickstart", f"--workdir={tmp_path}", status=2).err
