from tosakit.cli import main

main()
