# GPT-J-style: only a quarter of each head is rotated, in adjacent pairs.
rotary-percent: 0.25
rotary-interleaved: true
