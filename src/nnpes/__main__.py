from nnpes.cli import main

main()
