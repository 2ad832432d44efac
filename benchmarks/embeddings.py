"""`embeddings.py MODEL` races Heddle, over HTTP, against sentence-transformers in process, on texts of mixed length."""

import random
import statistics
import sys
import time
from pydoc_data.topics import topics

import numpy as np
from openai import OpenAI
from sentence_transformers import SentenceTransformer

from heddle.api.testing import RunningServer

source = random.Random(0)
words = " ".join(topics.values()).split()
texts = [" ".join(words[(at := source.randrange(len(words) - 200)) : at + source.randint(3, 120)]) for _ in range(512)]
server = RunningServer(sys.argv[1])
peer = SentenceTransformer(sys.argv[1], device="cpu")
ratios = []
try:
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    for _ in range(5):
        began = time.perf_counter()
        reply = client.embeddings.create(model=sys.argv[1], input=texts, extra_body={"truncate": True})
        middle = time.perf_counter()
        theirs = peer.encode(texts)
        ended = time.perf_counter()
        ratios.append((ended - middle) / (middle - began))
        print(f"{reply.usage.total_tokens / (middle - began):,.0f} tokens/s, {ratios[-1]:.2f}x")
finally:
    server.stop()
ours = np.array([each.embedding for each in reply.data])
cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
print(f"Median: {statistics.median(ratios):.2f}x. Least cosine: {cosines.min():.6f}")
