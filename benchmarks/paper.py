"""CARD in its paper's setting on ETT, beside the paper, and ablations of loss, blend and context.

python -m benchmarks.paper --data DIR [--only table|ablations]
"""

from benchmarks.protocols import NETWORK_ONLY, PAPER_PROTOCOL, evaluate_ett, run_sections

PAPER_MODEL = NETWORK_ONLY | {"model": {"pretrained": False}}
PUBLISHED = {
    "ETTh1": {96: (0.383, 0.391), 192: (0.435, 0.420), 336: (0.479, 0.442), 720: (0.471, 0.461)},
    "ETTh2": {96: (0.281, 0.330), 192: (0.363, 0.381), 336: (0.411, 0.418), 720: (0.416, 0.431)},
}
ABLATIONS = {
    "trained on MSE": {"learning": {"loss": "mse"}},
    "blend size 1": {"model": {"blend": 1}},
    "context 336": {"model": {"context": 336}},
    "context 720": {"model": {"context": 720}},
}


def print_paper_comparison(data_directory):
    for horizon in PUBLISHED["ETTh1"]:
        for name, published in PUBLISHED.items():
            (mse, mae), result = (
                published[horizon],
                evaluate_ett(data_directory, name, PAPER_PROTOCOL, horizon, PAPER_MODEL),
            )
            print(
                f"{name} {horizon:3}: {result}, published {mse:.3f}/{mae:.3f} "
                f"({result.mse / mse - 1:+.1%}/{result.mae / mae - 1:+.1%}), "
                f"fit {result.fit_seconds:.0f} s",
                flush=True,
            )


def print_ablations(data_directory):
    for change, settings in ABLATIONS.items():
        print(
            f"ETTh1 96, {change}: "
            f"{evaluate_ett(data_directory, 'ETTh1', PAPER_PROTOCOL, 96, PAPER_MODEL, settings)}",
            flush=True,
        )


if __name__ == "__main__":
    SECTIONS = {"table": print_paper_comparison, "ablations": print_ablations}
    run_sections(__doc__, SECTIONS)
