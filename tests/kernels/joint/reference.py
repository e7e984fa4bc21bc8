"""Joint attention written out from its definition, and masks with every kind of padding."""

import torch

from dsv_train.kernels.summaries import summaries_reference


def text_mask(clips, tokens):
    """The first clip has holes and a padded end, the second only padding, and the rest none."""
    mask = torch.ones(clips, tokens, dtype=torch.bool)
    mask[0, ::3] = mask[0, tokens * 3 // 4 :] = mask[1:2] = False
    return mask


def joint_reference(q, k, v, video, selection, knees, mask):
    """The first `video` tokens are video, which keeps its last tile if that is partial."""
    scale, tokens = q.shape[3] ** -0.5, q.shape[2]
    valid = q.new_ones(len(q), tokens, dtype=torch.bool)
    if mask is not None:
        valid[:, video:] = mask
    kept = valid[:, None, None].repeat(1, q.shape[1], tokens, 1)
    if selection is not None:
        size = selection.tile_size
        whole = video - video % size
        kept[:, :, :video, :whole] = selection.token_mask(video, video)[..., :whole]
    logits = (scale * q @ k.mT).masked_fill(~kept, -torch.inf)
    if knees is None:
        return logits.softmax(3) @ v * valid[:, None, :, None]

    means, moments, log_lengths = summaries_reference(k[:, :, :video], v[:, :, :video], size)
    (mean_keys, mean_values), (with_keys, with_values) = means.chunk(2, 3), moments.chunk(2, 3)
    spread = scale * (q @ with_keys * q).sum(3, keepdim=True).sqrt()
    beta = spread.minimum(knees.to(q.dtype)[:, None, None])
    tilt = beta / spread * scale * q @ with_values
    summaries = scale * q @ mean_keys.mT + log_lengths + beta * (spread - beta / 2)
    summaries = summaries.masked_fill(kept[..., :video:size].repeat_interleave(2, 3), -torch.inf)
    on_keys, on_summaries = torch.cat([logits, summaries], 3).softmax(3).tensor_split([tokens], 3)
    out = on_keys @ v + on_summaries @ mean_values + on_summaries.sum(3, keepdim=True) * tilt
    return out * valid[:, None, :, None]
