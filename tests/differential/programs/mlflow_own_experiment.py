# shell: MLFLOW_ALLOW_FILE_STORE=true MLFLOW_TRACKING_URI=file://$XDG_STATE_HOME/runs "$@"
# flags: --mlflow
# varies: \d{4}/\d\d/\d\d [\d:]+
# builds: mpich
# forms: local
# ranks: 1
import mlflow

mlflow.set_experiment("mine")
with mlflow.start_run() as run:
    mlflow.log_param("rate", 0.1)
print(mlflow.get_experiment(run.info.experiment_id).name)
print(mlflow.get_run(run.info.run_id).data.params)
