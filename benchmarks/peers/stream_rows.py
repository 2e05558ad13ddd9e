"""Take shuffled batches from a server, and print the seconds to the first and the rows a second after it.

python stream_rows.py READER URL BATCHES [CACHE]
"""

import json
import sys
import time
from itertools import islice

SEQ_LEN, BATCH = 4096, 8
reader, url, count = sys.argv[1], sys.argv[2], int(sys.argv[3])

if reader == "litdata":
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the loopback server has no certificate

    start = time.perf_counter()
    rows = StreamingDataset(url, sys.argv[4], item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True)
    loader = StreamingDataLoader(rows, batch_size=BATCH)
else:
    import s3fs  # noqa: F401  (imports are not timed)

    import tokenmill

    start = time.perf_counter()
    rows = tokenmill.open(url, seq_len=SEQ_LEN, stream=True)
    loader = tokenmill.Loader(rows, BATCH, extras=["position_ids"])

batches = iter(loader)
next(batches)
first = time.perf_counter()
taken = BATCH * sum(1 for _ in islice(batches, count - 1))
print(json.dumps([first - start, taken / (time.perf_counter() - first), taken + BATCH]))
