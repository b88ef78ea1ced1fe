"""Tells a model's vocabularies about the model, and has a base model stop at the end of a turn."""

import dataclasses

from mtf_model.config import selectors
from mtf_model.config.bindings import Bindings
from mtf_model.graph.network import Network
from mtf_model.vocabulary.chat_encoding import chat_encoder
from mtf_model.vocabulary.vocabularies import EOS_ID, ModelTraits, Vocabularies


def for_chats(
    network: Network, vocabularies: Vocabularies, is_chat_tuned: bool, is_verbatim: bool = False
) -> tuple[Network, Vocabularies]:
    """Returns the network, and the vocabularies with that network's `ModelTraits`.

    A base model stops only at the end of a document, and conversations teach it to end its answers
    with another token. So once it `is_chat_tuned`, that token is among the network's `end_tokens`,
    which a model directory saves and an export takes over.
    """
    options, is_lm = network.options[-1], network.model_type == "lm"
    stops = tuple(options.end_tokens)
    traits = ModelTraits(is_lm, options.attend_to_start, stops, is_chat_tuned, is_verbatim)
    vocabularies = dataclasses.replace(vocabularies, model=traits)
    chat = chat_encoder(vocabularies) if is_chat_tuned else None
    if not chat or chat.end_of_turn in (None, EOS_ID, *traits.end_tokens):
        return network, vocabularies
    scope = "decoder" if network.model_type == "bitransformer" else ""
    ends = {(scope, selectors.LAYERS, "end_tokens"): (*traits.end_tokens, chat.end_of_turn)}
    network = dataclasses.replace(network, bindings=network.bindings.overridden_by(Bindings(ends)))
    return for_chats(network, vocabularies, is_chat_tuned, is_verbatim)
