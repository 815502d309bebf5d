import pytest

from smokehouse.credentials import redact


@pytest.mark.parametrize(
    "text",
    [
        "https://me:hun/ter2@index.example.com/simple",
        "https://me:p@ter2@127.0.0.1:8080/simple",
        "https://ter2@example.com/a.whl?signature=ter2",
        "HF_TOKEN=ter2 vllm serve",
        "--api-key ter2 --hf_token=ter2",
        """{"extra": {"secretAccessKey": "a ter2"}}""",
        "non-default args: {'hf_token': 'ter2'}",
    ],
)
def test_a_secret_is_hidden(text):
    assert "ter2" not in redact(text)


@pytest.mark.parametrize(
    "text",
    ["max_tokens=4 eos_token='</s>' --tokenizer org/model", "git+https://host/repo.git@v1.0", "a token is due"],
)  # fmt: skip
def test_what_only_looks_like_one_is_kept(text):
    assert redact(text) == text
