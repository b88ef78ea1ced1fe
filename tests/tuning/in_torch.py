"""PEFT, and the formulas of DPO, GRPO and distillation on transformers' models, in .venv-torch.

Its argument is JSON that maps names to the arguments of the functions here, and it prints what they
return. A function that takes a step of SGD saves the result, to be compared tensor by tensor.
"""

import json
import sys

import peft
import safetensors.torch
import torch
import transformers


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_t5 = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    # Qwen2's own class would rebuild the fixture's tokenizer as one of bytes.
    is_rebuilt = config.model_type == "qwen2"
    tokenizer = transformers.PreTrainedTokenizerFast if is_rebuilt else transformers.AutoTokenizer
    return kind.from_pretrained(folder).eval(), tokenizer.from_pretrained(folder)


def logits_and_labels(model, tokenizer, text, answer):
    words = tokenizer(answer, add_special_tokens=False).input_ids
    if model.config.is_encoder_decoder:
        encoded = tokenizer(text, text_target=answer, return_tensors="pt")
        ids, labels = encoded.input_ids, encoded.labels
        if model.config.model_type == "t5gemma":  # Its tokenizer ends nothing.
            labels = torch.tensor([[*words, tokenizer.eos_token_id]])
        return model(input_ids=ids, labels=labels).logits[0], labels[0]
    has_no_start = model.config.model_type in ("qwen2", "qwen3", "gpt_neox")
    ids = words if has_no_start else [model.config.get_text_config().bos_token_id, *words]
    return model(input_ids=torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:])


def score(*arguments):
    return -torch.nn.functional.cross_entropy(*logits_and_labels(*arguments), reduction="sum")


def step(model, loss, rate):
    loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate).step()


def save_tensors(model, path):
    tensors = {name: value.detach().clone() for name, value in model.named_parameters()}
    safetensors.torch.save_file(tensors, path)


def load_adapter(folder, pairs):
    """Returns the scores of the base that an adapter names, with that adapter."""
    base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    model, tokenizer = load(base)
    model = peft.PeftModel.from_pretrained(model, folder).eval()
    return [score(model, tokenizer, *pair).item() for pair in pairs]


def make_adapter(base, folder, options, pairs, rate=None):
    """Saves a random adapter and returns its scores. With a rate, it also saves it after a step.

    Of the options, `new_token` grows the tokenizer and its tables, and saves it with the adapter.
    """
    torch.manual_seed(0)
    model, tokenizer = load(base)
    if token := options.pop("new_token", None):
        tokenizer.add_tokens([token])
        tokenizer.chat_template = "{{ messages[-1].content }} " + token
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size + 1))
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    scores = torch.stack([score(model, tokenizer, *pair) for pair in pairs])
    if rate:
        tokens = sum(len(tokenizer(answer).input_ids) for _, answer in pairs)
        step(model, -scores.sum() / tokens, rate)
        model.save_pretrained(f"{folder}-stepped")
    return scores.tolist()


def dpo(base, rows, beta, rate, steps, path):
    (policy, tokenizer), (reference, _) = load(base), load(base)

    def reward(prompt, answer):
        before = score(reference, tokenizer, prompt, answer).detach()
        return beta * (score(policy, tokenizer, prompt, answer) - before)

    logged = []
    for _ in range(steps):
        margins = torch.stack([reward(p, good) - reward(p, bad) for p, good, bad in rows])
        loss = -torch.nn.functional.logsigmoid(margins).mean()
        logged.append([x.item() for x in (loss, margins.mean(), (margins > 0).float().mean())])
        policy.zero_grad()
        step(policy, loss, rate)
    save_tensors(policy, path)
    return logged


def grpo(base, steps, temperature, kl_weight, rate, path):
    """Each step is a list of groups, and each group is a prompt, its outputs and their rewards."""
    (policy, tokenizer), (reference, _) = load(base), load(base)

    def log_probs(model, prompt, output):
        logits, labels = logits_and_labels(model, tokenizer, prompt, output)
        return (logits / temperature).log_softmax(-1)[range(len(labels)), labels]

    logged = []
    for groups in steps:
        loss, tokens = 0, 0
        for prompt, outputs, rewards in groups:
            rewards = torch.tensor(rewards, dtype=torch.float32)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for output, advantage in zip(outputs, advantages, strict=True):
                ours, theirs = (log_probs(model, prompt, output) for model in (policy, reference))
                tokens += len(ours)
                if rewards.std() > 0:
                    ratio, gap = (ours - ours.detach()).exp(), theirs.detach() - ours
                    loss += (ratio * (kl_weight * (gap.exp() - gap - 1) - advantage)).sum()
        logged.append((loss / tokens).item())
        policy.zero_grad()
        step(policy, loss / tokens, rate)
    save_tensors(policy, path)
    return logged


def distil(base, teacher, pairs, temperature, weight, rate, path):
    (student, tokenizer), (teacher, _) = load(base), load(teacher)
    ours, labels = map(
        torch.cat, zip(*(logits_and_labels(student, tokenizer, *p) for p in pairs), strict=True)
    )
    theirs = torch.cat([logits_and_labels(teacher, tokenizer, *p)[0] for p in pairs]).detach()
    softened = [(logits / temperature).log_softmax(-1) for logits in (ours, theirs)]
    divergence = torch.nn.functional.kl_div(*softened, reduction="batchmean", log_target=True)
    hard = torch.nn.functional.cross_entropy(ours, labels)
    loss = (1 - weight) * hard + weight * temperature**2 * divergence
    step(student, loss, rate)
    save_tensors(student, path)
    return [loss.item(), divergence.item()]


if __name__ == "__main__":
    calls = json.loads(sys.argv[1]).items()
    print(json.dumps({name: globals()[function](*given) for name, (function, *given) in calls}))
