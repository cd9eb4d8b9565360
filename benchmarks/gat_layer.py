"""One attention layer, forward and back, against PyTorch Geometric's GATConv; and a default run's memory.

pip install torch_geometric
python benchmarks/gat_layer.py [--data amazon-toys] [--dim 64]
"""

import argparse
import platform

import torch
from timing import medians, peak_gb
from torch.nn import functional as F

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.models.rating.layers import LEAK, Layer, Nodes
from gpan.models.rating.network import GAT, Attention
from gpan.training.trainer import build_model, fit

REPEATS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="amazon-toys")
    parser.add_argument("--dim", type=int, default=64)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{platform.processor() or platform.machine()}, one thread, torch {torch.__version__}")

    config = configure("gat")
    data = load(args.data, config).split(config)
    model = build_model(GAT, config, data.sizes)
    assert isinstance(model, GAT)
    for _ in fit(model, data):
        pass
    print(f"a default run's peak memory: {peak_gb():.2f} GB")

    from torch_geometric.nn import GATConv  # only now, so that its memory is not counted above

    whole = model.rating_graph().whole(1)
    hop, degree = whole.hops[0], whole.counts.sum(1)
    nodes = Nodes(whole.nodes < model.users, degree, whole.totals / degree)
    attention = Attention(args.dim, levels=0)
    ours = Layer(args.dim, 0, attention)
    theirs = GATConv(args.dim, args.dim, negative_slope=LEAK, add_self_loops=False, bias=False)
    with torch.no_grad():
        theirs.lin.weight.copy_(ours.w.weight)
        theirs.att_dst.copy_(attention.a[0])
        theirs.att_src.copy_(attention.a[1])
    h = torch.randn(model.nodes, args.dim, requires_grad=True)
    edge_list = torch.stack([hop.edges.source, hop.edges.target])
    work = {"gpan": lambda: ours(h, hop, nodes), "GATConv": lambda: F.leaky_relu(theirs(h, edge_list), LEAK)}
    outputs = [forward() for forward in work.values()]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    grad = torch.randn_like(h)
    taken = medians({name: lambda run=run: run().backward(grad) for name, run in work.items()}, REPEATS)
    print(f"{model.nodes:,} nodes, {edge_list.shape[1]:,} edges, width {args.dim}; the outputs agree")
    print(", ".join(f"{name} {1000 * value:.1f} ms" for name, value in taken.items()))
    print(f"gpan is {taken['GATConv'] / taken['gpan']:.1f} times as fast")


if __name__ == "__main__":
    main()
