"""Plugging in a package whose envs must be registered by a call. It needs `pip install minatar`.

python train.py --env envs.minatar_games:MinAtar/Breakout-v1 --steps 100000
"""

from minatar.gym import register_envs

register_envs()
