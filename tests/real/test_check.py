"""`check --run` on releases that no shipped stack has."""

from fixtures.shipped import smokehouse


def test_a_vllm_that_counts_its_tokens_in_a_kernel_serves():
    pins = ("vllm==0.36.0", "--python=3.11", "--as-of=release")
    run = smokehouse("check", *pins, "--target=t4", "--run", "--no-fixes")
    assert (run.code, run.json["verdict"]) == (0, "clear"), run.out
