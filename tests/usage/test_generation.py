import json

import numpy as np
import pytest

from quantmill.usage.generation import Rules

WHISPER = {"lang_to_id": {"<|en|>": 5, "<|de|>": 6}, "task_to_id": {"translate": 7, "transcribe": 8}}
WHISPER |= {"no_timestamps_token_id": 9, "forced_decoder_ids": [[1, None], [2, 8]]}


def rules(folder, **config):
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 4, **config}))
    return Rules(folder)


@pytest.mark.parametrize(
    ("config", "prompt"),
    [
        ({}, [4]),
        ({"forced_bos_token_id": 0}, [4, 0]),
        (WHISPER, [4, 6, 8, 9]),
        (WHISPER | {"language": "en", "task": "translate"}, [4, 5, 7, 9]),
        (WHISPER | {"language": "<|en|>", "forced_decoder_ids": None}, [4, 5, 8, 9]),
        ({"no_timestamps_token_id": 9, "forced_decoder_ids": [[1, 9]]}, [4, 9]),
    ],
)
def test_the_prompt_follows_the_config_and_the_detected_language(config, prompt, tmp_path):
    assert rules(tmp_path, **config).prompt(lambda: np.arange(10.0)) == prompt


def test_some_tokens_are_suppressed_only_at_the_start(tmp_path):
    chosen = rules(tmp_path, suppress_tokens=[9], begin_suppress_tokens=[8]).choose
    assert [chosen(np.arange(10.0), [4], is_first) for is_first in (True, False)] == [7, 8]
