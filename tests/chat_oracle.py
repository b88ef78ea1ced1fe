"""Random conversations, and a check of their tokens against transformers' `apply_chat_template`."""

import dataclasses
import itertools
import random

import transformers
from chat_models import TAGS, WORDS

from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.tokenizing import Tokenizer
from mtf_model.tokenizers.vocabularies import ModelTraits, open_vocabulary

ODD_TEXTS = [" ", "\n", "\n\n", "\t", "{{ x }}", '"', "\\n", "<b>", "a\u0301"]
FEATURES = ("system", "tools", "reasoning", "odd text", "control tokens", "weights")
TOOL = {
    "name": "irrigate",
    "description": "Waters one bed.",
    "parameters": {
        "type": "object",
        "properties": {"litres": {"type": "number", "description": "How much."}},
        "required": ["litres"],
    },
}


def conversation(generator: random.Random, features, controls):
    """Returns messages and tools. `controls` are the tokens that their texts may spell."""

    def text(more=()):
        odd = ODD_TEXTS if "odd text" in features else []
        typed = [*controls, *more] if "control tokens" in features else []
        parts = generator.choices([*WORDS, *odd, *typed], k=generator.randint(0, 4))
        parts.insert(generator.randint(0, len(parts)), generator.choice(WORDS[:3]))
        return generator.choice(["", " "] if odd else [" "]).join(parts)

    def answer(**fields):
        if "reasoning" in features and generator.random() < 0.6:
            fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text())
        if "weights" in features and generator.random() < 0.3:
            fields["weight"] = 0
        return {"role": "assistant", **fields}

    messages = [{"role": "system", "content": text()}] if "system" in features else []
    for _ in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": text(TAGS)})
        if "tools" in features and generator.random() < 0.6:
            function = {"name": TOOL["name"], "arguments": {"litres": generator.choice([3, 0.5])}}
            call = {"id": "call00001", "type": "function", "function": function}
            messages.append(answer(content="", tool_calls=[call]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text()})
        messages.append(answer(content=text()))
    messages[-1].pop("weight", None)
    return messages, [{"type": "function", "function": TOOL}] if "tools" in features else None


class Oracle:
    """Compares our tokens with transformers', for the tokenizer and the template in a folder."""

    def __init__(self, folder):
        self.theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        traits = ModelTraits(is_lm=True, reads_start_token=False, is_chat_tuned=True)
        self.ours = Tokenizer(dataclasses.replace(open_vocabulary(folder), model=traits))
        self._original_ids = self.ours.vocabularies.targets.original_ids
        self.ends = {self.theirs.eos_token_id, *self._ids([self.ours.chat.end_of_turn or 1])}

    def check(self, messages, tools):
        """Asserts that each answer, and nothing else, is learned after the prompt that serves it.

        Returns the number of training sequences.
        """
        whole = Conversation.of(messages, tools)
        sequences = [each["targets"].tolist() for each in self.ours.encode_conversation(whole)]
        places = [
            n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)
        ]
        learned = [found for ids in sequences for found in self._answers_in(ids)]
        assert len(learned) == len(places), "the number of answers differs"
        for place, (prompt, answer) in zip(places, learned, strict=True):
            expected = self._applied(messages[:place], tools, True)
            assert prompt == expected, f"the prompt differs: {self.theirs.decode(prompt)!r}"
            served = self.ours.encode(Conversation.of(messages[:place], tools), None)["inputs"]
            assert self._ids(served[:-1]) == expected, "the served prompt differs"
            self._check_answer(prompt, answer, self._applied(messages[: place + 1], tools, False))
        return len(sequences)

    def _check_answer(self, prompt, answer, whole):
        decode = self.theirs.decode
        assert [token in self.ends for token in answer] == [*[False] * (len(answer) - 1), True]
        if whole[: len(prompt)] == prompt:
            rest = whole[len(prompt) :]
            if ends := [n for n, token in enumerate(rest) if token in self.ends]:
                assert answer == rest[: ends[0] + 1], f"the answer differs: {decode(answer)!r}"
            else:  # The template does not close the turn, so the model's own end token does.
                assert decode(answer[:-1]) == decode(rest).rstrip(), "the answer differs"
            return
        # transformers has no tokens for this answer after this prompt, but it has the text.
        text = decode(whole)
        _, found, after = text.rpartition(decode(answer[:-1]))
        assert found, f"the answer's text differs: {decode(answer)!r}"
        assert not any(word in after for word in WORDS[:3]), "the answer ends too soon"
        if text.startswith(decode(prompt)):
            assert text.startswith(decode(prompt + answer[:-1])), "the answer starts elsewhere"

    def _applied(self, messages, tools, add_generation_prompt):
        return self.theirs.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            sanitize_control_tokens=True,
            return_dict=False,
        )

    def _answers_in(self, signed):
        read = []
        for is_learned, run in itertools.groupby(signed, lambda token: token > 0):
            ids = self._ids(map(abs, run))
            if is_learned:
                yield list(read), ids
            read += ids

    def _ids(self, ours):
        return [int(self._original_ids[n - 1]) for n in ours]
