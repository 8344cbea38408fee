"""Starts a head with attention that copies from its context.

Left to itself, a head does not discover copying within a small budget. Row j holds the target's
state at token j and the embedding of token j+1. So a query that spells the row's next token can
find an earlier row whose state reveals the same token, and read what followed it there.
"""

from collections.abc import Sequence

import numpy as np

from fastdeploy_mtp.self_chat.generator import Chat
from fastdeploy_mtp.training.head import TrainableHead

_SAMPLE_ROWS = 40_000
_RIDGE = 0.03
_MATCH_SCORE = 35.0  # the attention score of a perfect match
_COPY_STRENGTH = 1.5


def wire_for_copying(head: TrainableHead, embeddings: np.ndarray, chats: Sequence[Chat]) -> None:
    size, dim = head.shape.hidden_size, head.shape.head_dim
    token_ids, hidden = _sample(chats)
    states, tokens = _normalized(hidden), _normalized(embeddings[token_ids])

    # Canonical correlation finds the code for tokens that states reveal best.
    whiten_states, whiten_tokens = _whitener(states), _whitener(tokens)
    cross = (states - states.mean(0)).T @ (tokens - tokens.mean(0)) / len(states)
    left, _, right = np.linalg.svd(whiten_states @ cross @ whiten_tokens)
    token_code = _centered(tokens) @ whiten_tokens @ right.T[:, :dim]
    state_code = _centered(states) @ whiten_states @ left[:, :dim]
    # The layer has no bias, so the centring is fitted too.
    spell, reveal = _fit(tokens, token_code), _fit(states, state_code)

    still = np.flatnonzero(np.arange(dim) % (dim // 2) >= dim // 8)  # elements that RoPE spares
    gain = (_MATCH_SCORE * dim**0.5 / len(still)) ** 0.5
    qkv = np.zeros((2 * size, 3, dim), np.float32)
    qkv[:size, 0, still] = gain * spell[:, : len(still)]
    qkv[size:, 1, still] = gain * reveal[:, : len(still)]
    qkv[:size, 2] = spell
    head.parameters["copying_qkv"].set_value(qkv.reshape(2 * size, -1))

    # A copied token is turned into the kind of state that predicts it.
    output = head.parameters["output"].numpy()
    output[:dim] = _COPY_STRENGTH * _fit(token_code[1:], _centered(states[:-1]))
    head.parameters["output"].set_value(output)


def _sample(chats: Sequence[Chat]) -> tuple[np.ndarray, np.ndarray]:
    """Consecutive tokens and their states, without the templates that all chats share."""
    token_ids, hidden, count = [], [], 0
    for index in np.random.default_rng(0).permutation(len(chats)):
        chat = chats[index]
        token_ids.append(chat.token_ids[chat.answer_start :])
        hidden.append(chat.hidden[chat.answer_start :])
        if (count := count + len(token_ids[-1])) >= _SAMPLE_ROWS:
            break
    return np.concatenate(token_ids), np.concatenate(hidden)


def _normalized(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-12)


def _centered(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)


def _whitener(x: np.ndarray) -> np.ndarray:
    x = _centered(x)
    values, vectors = np.linalg.eigh(x.T @ x / len(x))
    return (vectors * (values.clip(0) + _RIDGE * values.mean()) ** -0.5) @ vectors.T


def _fit(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Ridge regression."""
    gram = x.T @ x
    return np.linalg.solve(gram + _RIDGE / 10 * gram.diagonal().mean() * np.eye(len(gram)), x.T @ y)
