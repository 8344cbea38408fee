"""The worker process: holds the model and answers each plan with a result."""

from fastdeploy_mtp.worker.process import serve_engine
from fastdeploy_mtp.worker.worker import Worker

if __name__ == "__main__":
    serve_engine(lambda config, engine: Worker(config))
