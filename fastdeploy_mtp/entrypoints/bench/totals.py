"""The figures that `bench serve` and `bench throughput` both report."""


def totals(duration: float, completed: int, inputs: int, outputs: int) -> dict[str, float]:
    """Under the keys of FastDeploy's benchmark_serving.py."""
    return {
        "duration": duration,
        "completed": completed,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": completed / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
