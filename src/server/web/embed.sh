#!/usr/bin/env bash
# Writes the C table of server/page.h for the files given.
set -euo pipefail

echo '#include "server/page.h"'
echo 'const page_file page_files[] = {'
for path; do
    echo "{\"${path##*/}\", $(wc -c <"$path"), (const unsigned char[]){"
    od -An -v -tu1 "$path" | sed -E 's/ *([0-9]+)/\1,/g'
    echo '}},'
done
echo '{0}};'
