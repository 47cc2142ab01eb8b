"""Adapters that peft writes."""

from tests.support.logits import compile_model, logits_after_chunks, reference_model, runner_for

TOKENS = list(range(40, 90))


def write_adapter(base, folder, resized_to=None, **options):
    """Returns the adapted model's logits after `TOKENS`."""
    import peft
    import torch

    torch.manual_seed(0)
    model = reference_model(base)
    if resized_to:
        model.resize_token_embeddings(resized_to, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **options})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder, save_embedding_layers=bool(resized_to))
        return model(torch.tensor([TOKENS])).logits[0, -1].numpy()


def adapted_logits(model, data_dir, **choice):
    return logits_after_chunks(runner_for(compile_model(model, data_dir, **choice)), TOKENS, [len(TOKENS)])[0]
