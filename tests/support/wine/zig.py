"""Stands in for zig under Wine, which cannot run the Windows one. It hands its arguments to run.py, outside."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

request = Path(os.environ["BENDAY_TEST_SPOOL"], uuid.uuid4().hex)
request.write_text(json.dumps(sys.argv[1:]))
request.rename(request.with_suffix(".asked"))
while not (answer := request.with_suffix(".answered")).exists():
    time.sleep(0.02)
status, output, messages = json.loads(answer.read_text())
sys.stdout.write(output)
sys.stderr.write(messages)
sys.exit(status)
