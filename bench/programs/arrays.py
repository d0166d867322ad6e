"""Programs written with whole arrays."""

import numpy as np


def great_circle(latitude, longitude, other_latitude, other_longitude):
    first, second = np.radians(latitude), np.radians(other_latitude)
    across = np.radians(other_longitude - longitude)
    chord = np.sin((second - first) / 2) ** 2 + np.cos(first) * np.cos(second) * np.sin(across / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(np.clip(chord, 0, 1)))


def normal_cdf(x):
    k = 1 / (1 + 0.2316419 * np.abs(x))
    series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi) * series
    return np.where(x > 0, 1 - tail, tail)


def black_scholes(price, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    upper = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    return price * normal_cdf(upper) - strike * np.exp(-rate * years) * normal_cdf(upper - spread)


def jacobi(grid, steps):
    for _ in range(steps):
        grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])


def fdtd(ex, ey, hz, steps):
    for step in range(steps):
        ey[0, :] = np.sin(0.1 * step)
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def d_dx(field, h):
    return (field[1:-1, 2:] - field[1:-1, :-2]) / (2 * h)


def d_dy(field, h):
    return (field[2:, 1:-1] - field[:-2, 1:-1]) / (2 * h)


def neighbours(field):
    return field[1:-1, 2:] + field[1:-1, :-2] + field[2:, 1:-1] + field[:-2, 1:-1]


def cavity_flow(u, v, p, steps, viscosity=0.1):
    h = 2 / (len(u) - 1)
    dt = 0.1 * h * h / viscosity
    for _ in range(steps):
        source = (d_dx(u, h) + d_dy(v, h)) / dt - d_dx(u, h) ** 2 - 2 * d_dy(u, h) * d_dx(v, h) - d_dy(v, h) ** 2
        for _ in range(10):
            p[1:-1, 1:-1] = (neighbours(p) - h * h * source) / 4
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
        old_u, old_v = u.copy(), v.copy()
        for new, old, push in ((u, old_u, d_dx(p, h)), (v, old_v, d_dy(p, h))):
            carried = old_u[1:-1, 1:-1] * d_dx(old, h) + old_v[1:-1, 1:-1] * d_dy(old, h)
            diffused = viscosity * (neighbours(old) - 4 * old[1:-1, 1:-1]) / h**2
            new[1:-1, 1:-1] += dt * (diffused - carried - push)
        u[-1, :] = 1
    return u, v, p


def laplacian(field):
    return np.roll(field, 1, 0) + np.roll(field, -1, 0) + np.roll(field, 1, 1) + np.roll(field, -1, 1) - 4 * field


def gray_scott(u, v, steps):
    for _ in range(steps):
        reaction = u * v * v
        u += 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v += 0.08 * laplacian(v) + reaction - 0.1 * v


def softmax(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def n_body(position, velocity, mass, steps, dt=0.01):
    for _ in range(steps):
        x, y, z = position.T
        dx, dy, dz = x - x[:, np.newaxis], y - y[:, np.newaxis], z - z[:, np.newaxis]
        pull = mass * (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        velocity += dt * np.stack([(dx * pull).sum(axis=1), (dy * pull).sum(axis=1), (dz * pull).sum(axis=1)], axis=1)
        position += dt * velocity


def floyd_warshall(distance):
    for k in range(len(distance)):
        distance[:] = np.minimum(distance, np.add.outer(distance[:, k], distance[k, :]))


def k_means(points, centres, steps):
    for _ in range(steps):
        labels = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)
        members = labels[:, None] == np.arange(len(centres))
        centres = (members.T.astype(points.dtype) @ points) / np.maximum(members.sum(axis=0), 1)[:, None]
    return centres


def logistic_regression(features, labels, steps):
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    weights = np.zeros(features.shape[1])
    for _ in range(steps):
        predicted = 1 / (1 + np.exp(-(features @ weights)))
        weights -= 0.5 * np.dot(features.T, predicted - labels) / len(labels)
    return weights


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))


def perceptron(images, first, second):
    hidden = gelu(images.reshape(len(images), -1) @ first)
    hidden = (hidden - hidden.mean(axis=1, keepdims=True)) / np.sqrt(hidden.var(axis=1, keepdims=True) + 1e-5)
    return softmax(hidden @ second)


def schrodinger(wave, potential, steps, dt=0.01):
    drift = np.exp(-0.5j * dt * np.linspace(-np.pi, np.pi, wave.shape[1]) ** 2)
    for _ in range(steps):
        wave = wave * np.exp(-1j * dt * (potential + np.abs(wave) ** 2))
        wave = np.fft.ifft(np.fft.fft(wave) * drift)
    return wave


def mandelbrot(real, imaginary, steps):
    c = real + 1j * imaginary[:, None]
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, np.int32)
    for step in range(steps):
        inside = np.abs(z) < 2
        counts[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def page_rank(links, weights, steps):
    """Each row of the sparse matrix has the same number of entries."""
    rank = np.full(len(links), 1 / len(links))
    for _ in range(steps):
        rank = 0.15 / len(links) + 0.85 * (weights * rank[links]).sum(axis=1)
    return rank / rank.sum()
