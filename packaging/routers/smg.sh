#!/bin/sh
# Replicas of `stoker serve` behind SMG (pip install smg), which sends each request to the replica
# that has seen the longest part of it. The arguments are the replicas' URLs, then any of SMG's flags:
#
#     smg.sh http://127.0.0.1:9931 http://127.0.0.1:9932 --port 9930
#
# Left alone, SMG would listen on every interface and look for a tokenizer on the internet. It
# would also keep all conversations that share their instructions on one replica until that had 64
# requests more than another, where a replica runs 8 at once.
exec smg launch \
    --host 127.0.0.1 --port 9930 --prometheus-host 127.0.0.1 --disable-tokenizer-autoload \
    --backend vllm --policy cache_aware --balance-abs-threshold 4 \
    --health-check-interval-secs 2 --health-failure-threshold 2 --health-success-threshold 1 \
    --worker-startup-check-interval 1 \
    --worker-urls "$@"
