"""A folder as a read-only bucket and web server on loopback, which delays every request.

python -m benchmarks.slow_server FOLDER SECONDS

It prints its port. GET /sent gives the bytes that it has sent since that was last asked.
"""

import asyncio
import os
import re
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def _listing(bucket: Path, prefix: str) -> bytes:
    sizes = {
        str(path.relative_to(bucket)): path.stat().st_size for path in bucket.rglob("*") if path.is_file()
    }
    entries = "".join(
        f'<Contents><Key>{key}</Key><Size>{size}</Size><ETag>"1"</ETag></Contents>'
        for key, size in sorted(sizes.items())
        if key.startswith(prefix)
    )
    return f"<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>".encode()


async def serve(folder: Path, delay: float) -> None:
    sent = 0

    async def reply(head: str, writer: asyncio.StreamWriter) -> None:
        nonlocal sent
        method, target, _ = head.split(" ", 2)
        url = urlsplit(target)
        path, status, body = f"{folder}{unquote(url.path)}", "200 OK", b""
        if url.path == "/sent":
            body, sent = str(sent).encode(), 0
        elif "list-type" in url.query:
            body = _listing(Path(path), parse_qs(url.query).get("prefix", [""])[0])
        elif not os.path.isfile(path):
            status = "404 Not Found"
        else:
            start, size = 0, os.path.getsize(path)
            stop, headers = size, f'ETag: "1"\r\nLast-Modified: {_DATE}\r\n'
            if wanted := re.search(r"(?i)range: bytes=(\d+)-(\d*)", head):
                start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
                status = "206 Partial Content"
                headers += f"Content-Range: bytes {start}-{stop - 1}/{size}\r\n"
            writer.write(f"HTTP/1.1 {status}\r\n{headers}Content-Length: {stop - start}\r\n\r\n".encode())
            with open(path, "rb", buffering=0) as file:
                for at in range(start, stop if method == "GET" else start, 1 << 20):
                    writer.write(data := os.pread(file.fileno(), min(stop - at, 1 << 20), at))
                    sent += len(data)
                    await writer.drain()
            return
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                await asyncio.sleep(delay)
                await reply(head, writer)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
