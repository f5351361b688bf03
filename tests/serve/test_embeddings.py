import json
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel

from ratoon.backends.torch.embedder import Embedder
from ratoon.core.errors import ModelError
from tests.judges import endpoint
from tests.serve.support import TOKENIZER
from tests.serving import serving

VECTORS = {"data": [{"index": 0, "embedding": [0.6, 0.8]}]}


@pytest.fixture(scope="module")
def embedding(tiny_model, shared_url):
    with (
        endpoint() as (url, requests),
        serving(upstream=url, embedding_model=tiny_model, database_url=shared_url) as served,
    ):
        yield served
    assert not requests


def embed(served, texts, model="any", **options):
    answer = served.client.embeddings.create(model=model, input=texts, **options)
    return np.array([item.embedding for item in answer.data])


def states_of(model, text):
    with torch.no_grad():
        ids = torch.tensor([TOKENIZER.encode(text)])
        return AutoModel.from_pretrained(model)(ids).last_hidden_state[0].numpy()


def unit(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)


def test_a_vector_is_the_normalised_mean_in_either_encoding_and_any_size(embedding, tiny_model):
    mean = states_of(tiny_model, "Hello").mean(0)
    assert embed(embedding, ["Something longer", "Hello"])[1] == unit(mean)  # the SDK asks base64
    assert embed(embedding, "Hello", encoding_format="float")[0] == unit(mean)
    assert embed(embedding, "Hello", dimensions=8)[0] == unit(mean[:8])
    assert embed(embedding, "Hello", "text-embedding-3-small")[0] == unit(np.pad(mean, (0, 1504)))


def test_the_end_of_a_text_beyond_the_context_counts(embedding):
    one, other = embed(embedding, ["x" * 1024 + "y" * 500, "x" * 1024 + "z" * 500])
    assert one @ other < 0.999


def test_a_models_own_pooling_is_used(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    assert Embedder(str(folder)).embed("Hi", None)[0] == unit(states_of(tiny_model, "Hi")[-1])
    with pytest.raises(ModelError, match="Cannot load the embedding model"):
        Embedder(str(tmp_path))


@pytest.mark.parametrize("texts", ["", [], [1, 2], ["x"] * 2049, "x" * 8193], ids=range(5))
def test_bad_input_is_refused(embedding, texts):
    with pytest.raises(openai.BadRequestError, match="input"):
        embed(embedding, texts)


def test_without_a_model_they_are_the_upstreams(store_url):
    with (
        endpoint(lambda _: (200, VECTORS)) as (url, requests),
        serving(upstream=url, model="big", database_url=store_url) as proxy,
    ):
        assert embed(proxy, "Hi", "small", dimensions=2).tolist() == [[0.6, 0.8]]
    assert (requests[0]["model"], requests[0]["dimensions"]) == ("small", 2)


def test_with_neither_the_client_is_told_what_to_do(served):
    with pytest.raises(openai.NotFoundError, match="--embedding-model or --upstream"):
        embed(served, "Hi")
