"""The paper's equations in plain NumPy, one window at a time, sharing no code with glt_jax."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def run_lstm(x, kernel, bias):
    """Eq. 1 to 6 for ``[steps, features]``."""
    hidden = cell = np.zeros(len(bias) // 4)
    states = []
    for step_input in x:
        sums = kernel @ np.concatenate([step_input, hidden]) + bias
        input_sum, forget_sum, candidate_sum, output_sum = np.split(sums, 4)
        cell = sigmoid(forget_sum) * cell + sigmoid(input_sum) * np.tanh(candidate_sum)
        hidden = sigmoid(output_sum) * np.tanh(cell)
        states.append(hidden)
    return np.array(states)


def compute_attention(q, k, v, gate, factors=1.0):
    """Eq. 7 and 9 for ``[steps, heads, head_width]``. Returns the output and the weights.

    ``factors`` multiplies the unnormalised weights, and broadcasts to ``[heads, steps, steps]``.
    """
    step_count, head_count, head_width = q.shape
    factors = np.broadcast_to(factors, (head_count, step_count, step_count))
    output = np.zeros(v.shape)
    weights = np.zeros((head_count, step_count, step_count))
    for head in range(head_count):
        for step in range(step_count):
            scores = np.exp(k[:, head] @ q[step, head] / np.sqrt(head_width) * gate[step, head])
            scores *= factors[head, step]
            weights[head, step] = scores / scores.sum()
            output[step, head] = weights[head, step] @ v[:, head]
    return output, weights


def compute_prior(times, tau, positions, delta):
    """Eq. 10."""
    prior = np.zeros((len(times), len(times)))
    for row, column in np.ndindex(prior.shape):
        if np.linalg.norm(positions[row] - positions[column]) < delta:
            prior[row, column] = np.exp(-abs(times[row] - times[column]) / tau)
    return prior


def compute_physics_loss(weights, prior):
    """Eq. 11 for one head."""
    return ((weights - prior) ** 2).sum() / len(prior) ** 2


def compute_window(length, offset, sigma, size):
    """Eq. 13, with the centre moved back by the offset."""
    centre = size - 1 - offset - length / 2
    return np.array([np.exp(-((step - centre) ** 2) / (2 * sigma**2)) for step in range(size)])


def apply_dense(x, params):
    return x @ params["kernel"] + params["bias"]


def apply_layer_norm(x, params):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * params["scale"] + params["bias"]


def run_controller(params, config, inputs):
    """Eq. 12, the jump rule and Eq. 15. Returns the length, the offset and the feature weights."""
    signal_changes = np.r_[0, np.diff(inputs.components.sum(0))]
    changes = np.column_stack([signal_changes, inputs.valve_changes, inputs.control_changes])
    recent_changes = changes[-config.controller_steps :]
    state = run_lstm(recent_changes, params["lstm"]["kernel_0"], params["lstm"]["bias_0"])[-1]
    logits = apply_dense(state, params["choice"])
    length_range = config.window_max - config.window_min
    fraction = (config.window - config.window_min) / length_range
    length_bias = np.log(fraction / (1 - fraction))
    length = config.window_min + length_range * sigmoid(logits[0] + length_bias)
    if not inputs.valve_changes[-1]:
        blend = sigmoid(8 * (inputs.rise - 1))
        length = (1 - blend) * length + blend * config.window_max
    cold_extension = config.cold_gain * max(0, config.cold_threshold - inputs.ambient)
    length = min(config.window_max, length + cold_extension)
    return length, config.offset_max * sigmoid(logits[1] - 2), sigmoid(logits[2:] + 2)


def run_encoder_layer(params, config, x, inputs, prior, window):
    """Returns every step of the output, and the attention weights."""
    gate = np.ones((len(x), config.heads))
    factors = np.ones((config.heads, len(x), len(x)))
    if config.paga:
        changes = inputs.control_changes
        if config.gate_form == "key":
            changes = np.column_stack([changes, inputs.valve_changes])
        gate = sigmoid(changes @ params["gate_kernel"] + params["gate_bias"])  # Eq. 8
        if config.gate_form == "key":
            factors *= (gate / (1 - gate)).T[:, None, :]
        if config.prior_form == "bias":
            factors *= prior.clip(1e-4) ** params["prior_strength"][:, None, None]
    if config.window_form == "anchored":
        factors *= window
    head_shape = (len(x), config.heads, -1)
    q = apply_dense(x, params["query"]).reshape(head_shape)
    k = (x @ params["key_kernel"]).reshape(head_shape)
    v = (x @ params["value_kernel"]).reshape(head_shape)
    attended, weights = compute_attention(q, k, v, gate, factors)
    x = x + apply_dense(attended.reshape(x.shape), params["output"])
    x = apply_layer_norm(x, params["attention_norm"])
    hidden = np.maximum(apply_dense(x, params["expand"]), 0)
    x = x + apply_dense(hidden, params["contract"])
    return apply_layer_norm(x, params["feed_forward_norm"]), weights


def run_network(params, config, inputs):
    """Runs the whole model. Returns ``change``, ``logits`` and ``physics_loss`` by name."""
    step_count = inputs.components.shape[1]
    input_weights = window = 1.0
    if config.adaptive_window:
        length, offset, feature_weights = run_controller(params["controller"], config, inputs)
        centred_length = length if config.window_form == "centred" else 0
        window = compute_window(centred_length, offset, config.sigma or length / 2, step_count)
        input_weights = np.outer(window, feature_weights)  # Eq. 14
    times = np.arange(step_count)
    angles = np.outer(times, 10_000 ** (-np.arange(0, config.width, 2) / config.width))
    positional_encoding = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(step_count, -1)
    prior = compute_prior(times, config.prior_tau, inputs.positions, config.prior_delta)
    target = prior / prior.sum(1, keepdims=True) if config.normalise_prior else prior
    is_separate = config.ceemdan and config.lstm_inputs == "component"
    change_scale = np.abs(np.r_[0, np.diff(inputs.components.sum(0))][-16:]).mean() + 1e-3

    change = 0.0
    component_features, head_losses = [], []
    for index, component in enumerate(inputs.components):
        unweighted = np.column_stack([component, inputs.covariates])
        x = weighted = unweighted * input_weights
        if is_separate:
            changes = np.arcsinh(np.r_[0, np.diff(component)] / change_scale)
            x = np.column_stack([weighted[:, 0], changes * window])
        for layer in range(config.lstm_layers):
            kernel = params["lstms"][f"kernel_{layer}"][index]
            x = run_lstm(x, kernel, params["lstms"][f"bias_{layer}"][index])
        lstm_states = apply_dense(x, params["projection"])
        if is_separate:
            lstm_states += apply_dense(weighted[:, 1:], params["covariate_projection"])
        x = lstm_states + positional_encoding
        for layer in range(config.encoder_layers):
            x, weights = run_encoder_layer(
                params[f"encoder_{layer}"], config, x, inputs, prior, window
            )
            head_losses += [compute_physics_loss(head_weights, target) for head_weights in weights]
        fusion_inputs = [lstm_states[-1], x[-1], unweighted[-1]]
        if config.pyramid:
            fusion_inputs.append(inputs.pyramid)
        hidden = np.maximum(apply_dense(np.concatenate(fusion_inputs), params["fusion"]), 0)
        fused = x[-1] + apply_dense(hidden, params["fusion_output"])
        features = apply_layer_norm(fused, params["fusion_norm"])
        component_features.append(features)
        change += features @ params["forecast_kernel"][index] + params["forecast_bias"][index]
    return {
        "change": change,
        "logits": apply_dense(np.mean(component_features, 0), params["classifier"]),
        "physics_loss": np.mean(head_losses) if config.paga else 0.0,
    }
