"""Two gloo processes on this machine."""

from support.processes import ROOT, run


def on_two_ranks(script):
    options = "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = run("-m", "torch.distributed.run", *options, ROOT / script, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_dtensors_give_the_results_and_gradients_of_whole_tensors():
    assert on_two_ranks("tests/support/sharded_calls.py").count("is done") == 2


def test_the_context_parallel_example():
    assert "2 ranks on cpu: output within" in on_two_ranks("examples/context_parallel.py")
