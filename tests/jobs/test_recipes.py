"""The frameworks' recipes and callbacks. test_mlflow.py runs Lightning's recipe."""

import pytest

import recipes

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("title", ["Hugging Face Trainer", "accelerate", "JAX"])
def test_term_saves_at_one_step_and_the_next_run_goes_on_from_it(box, title):
    recipes.stop_and_resume(box, title)


@pytest.mark.long
def test_the_callback_fits_the_older_package_accumulation_and_a_second_fit(box):
    source = """
        import pytorch_lightning as pl, torch
        from rankguard.lightning import SaveOnStop
        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
            def training_step(self, batch): return self.layer(batch).sum()
        for steps in 3, 1000:
            trainer = pl.Trainer(max_steps=steps, min_steps=steps, accumulate_grad_batches=2,
                                 logger=False, callbacks=SaveOnStop())
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 1)))
        log((trainer.global_step, torch.load("stop.ckpt")["global_step"], rankguard.should_stop()))
        """
    box.run(source, "--each", "--exit-every-steps", "5", form="alone").expect(0, "notice")
    assert (box.dir / "log0").read_text() == "(2, 2, True)\n"
