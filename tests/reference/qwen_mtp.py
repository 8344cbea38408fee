"""Qwen's MTP layer in torch. transformers lacks it, so it is built from that library's parts."""

import copy

import torch
from safetensors.torch import load_file, save_file


class QwenMtp(torch.nn.Module):
    def __init__(self, text_model):
        super().__init__()
        config = copy.deepcopy(text_model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        size, norm = config.hidden_size, type(text_model.norm)
        self.pre_fc_norm_embedding = norm(size, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(size, config.rms_norm_eps)
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.model = type(text_model)(config)
        del self.model.embed_tokens

    def forward(self, next_embeddings, hidden, positions=None):
        joined = self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(hidden)
        inputs = self.fc(torch.cat(joined, -1))
        output = self.model(inputs_embeds=inputs, position_ids=positions, use_cache=False)
        return output.last_hidden_state

    def save_into(self, folder):
        own = {
            f"mtp.{k.removeprefix('model.')}": v.bfloat16() for k, v in self.state_dict().items()
        }
        path = folder / "model.safetensors"
        save_file(load_file(path) | own, path, {"format": "pt"})
