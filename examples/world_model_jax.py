"""A small recurrent world model in JAX, trained on windows of Atari steps. It needs no torch.

python examples/world_model_jax.py --steps 20000 --updates 2000
"""

import argparse

import ale_py
import gymnasium as gym
import jax
import jax.numpy as jnp

import rbstorage

N_ENVS, BATCH_SIZE, LENGTH, SIDE, HIDDEN = 2, 8, 16, 32, 64
LEARNING_RATE = 0.2


def collect(name: str, steps: int, buffer: rbstorage.ArrayBuffer) -> int:
    """Play at random, and return the number of actions."""
    gym.register_envs(ale_py)

    def make_env() -> gym.Env:
        return gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1), screen_size=SIDE)

    # Otherwise a step after an episode's end would only reset its environment.
    at_once = gym.vector.AutoresetMode.SAME_STEP
    envs = gym.vector.SyncVectorEnv([make_env] * N_ENVS, autoreset_mode=at_once)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(steps // N_ENVS):
        action = envs.action_space.sample()
        next_obs, _, terminated, truncated, _ = envs.step(action)
        buffer.add({"obs": obs, "action": action, "done": terminated | truncated})
        obs = next_obs
    return int(envs.single_action_space.n)


def prediction_error(weights: dict, obs: jax.Array, actions: jax.Array) -> jax.Array:
    """Predict each frame of `[batch, time, height, width]` from the steps before it."""
    frames = (obs / 255).reshape(BATCH_SIZE, LENGTH, -1).swapaxes(0, 1)
    inputs = frames @ weights["encoder"] + weights["actions"][actions.T]

    def advance(state: jax.Array, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.tanh(state @ weights["memory"] + seen)
        return state, state @ weights["decoder"]

    _, predicted = jax.lax.scan(advance, jnp.zeros((BATCH_SIZE, HIDDEN)), inputs[:-1])
    return jnp.mean((predicted - frames[1:]) ** 2)


@jax.jit
def update(weights: dict, obs: jax.Array, actions: jax.Array) -> tuple[dict, jax.Array]:
    loss, gradients = jax.value_and_grad(prediction_error)(weights, obs, actions)
    return jax.tree.map(lambda old, slope: old - LEARNING_RATE * slope, weights, gradients), loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--updates", type=int, default=2_000)
    arguments = parser.parse_args(argv)

    with rbstorage.ArrayBuffer(1_000_000, n_envs=N_ENVS, seed=0) as buffer:
        actions = collect(arguments.env, arguments.steps, buffer)
        shapes = {"encoder": (SIDE**2, HIDDEN), "actions": (actions, HIDDEN)}
        shapes |= {"memory": (HIDDEN, HIDDEN), "decoder": (HIDDEN, SIDE**2)}
        keys = iter(jax.random.split(jax.random.key(0), len(shapes)))
        weights = {
            name: jax.random.normal(next(keys), shape) / 30 for name, shape in shapes.items()
        }
        for number in range(arguments.updates):
            batch = buffer.sample(BATCH_SIZE, length=LENGTH, end_key="done")
            weights, loss = update(weights, batch["obs"], batch["action"])
            if number % 100 == 0 or number == arguments.updates - 1:
                print(f"Update {number}: loss {loss:.5f}")


if __name__ == "__main__":
    main()
