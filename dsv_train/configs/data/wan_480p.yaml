# Wan 2.1's encoders, frame rate and 480p sizes, with shorter buckets for shorter videos.
vae: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
text_encoder: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
text_tokens: 512
fps: 16
buckets: [81x480x832, 81x832x480, 33x480x832, 33x832x480]
