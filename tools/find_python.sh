#!/bin/sh
# Print the path of a Python interpreter of version $1 (such as 3.14), or nothing if there is none.
# Each candidate is run, because a pyenv shim exists even for a version that it cannot start.
version=$1
{
    printf '%s\n' "$PATH" | tr : '\n' | while IFS= read -r directory; do
        printf '%s\n' "$directory/python$version" "$directory/python3"
    done
    printf '%s/bin/python\n' "$(pyenv prefix "$version")"
    uv python find --system "$version"
} 2>/dev/null | while IFS= read -r candidate; do
    "$candidate" -c "import sys; assert sys.version.startswith('$version.'); print(sys._base_executable)" \
        2>/dev/null </dev/null && break
done
