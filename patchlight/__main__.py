from patchlight.cli.app import main

main()
